// Makes a newer x86 processor look like one with only AVX2, to every library in a process:
//     cc -O2 -shared -fPIC benchmarks/without_vnni.c -o /tmp/without_vnni.so
//     LD_PRELOAD=/tmp/without_vnni.so python benchmarks/speed.py DATA
// Linux traps each CPUID instruction, and this answers it. /proc/cpuinfo must list cpuid_fault.
#define _GNU_SOURCE
#include <asm/prctl.h>
#include <cpuid.h>
#include <signal.h>
#include <stdlib.h>
#include <sys/syscall.h>
#include <ucontext.h>
#include <unistd.h>

static const unsigned avx512_in_ebx = 0xdc230000, avx512_in_ecx = 0x00005842, avx512_and_amx_in_edx = 0x03c0010c;

static void answer(int signal_number, siginfo_t* info, void* context) {
    greg_t* registers = ((ucontext_t*)context)->uc_mcontext.gregs;
    const unsigned char* instruction = (const unsigned char*)registers[REG_RIP];
    if (info->si_code != SI_KERNEL || instruction[0] != 0x0f || instruction[1] != 0xa2) {
        signal(signal_number, SIG_DFL);  // a real crash
        return;
    }
    unsigned leaf = registers[REG_RAX], subleaf = registers[REG_RCX], eax, ebx, ecx, edx;
    syscall(SYS_arch_prctl, ARCH_SET_CPUID, 1);
    __cpuid_count(leaf, subleaf, eax, ebx, ecx, edx);
    syscall(SYS_arch_prctl, ARCH_SET_CPUID, 0);
    if (leaf == 7 && subleaf == 0) {
        ebx &= ~avx512_in_ebx;
        ecx &= ~avx512_in_ecx;
        edx &= ~avx512_and_amx_in_edx;
    } else if (leaf == 7 && subleaf == 1) {  // AVX-VNNI, bfloat16 and later extensions
        eax = edx = 0;
    }
    registers[REG_RAX] = eax;
    registers[REG_RBX] = ebx;
    registers[REG_RCX] = ecx;
    registers[REG_RDX] = edx;
    registers[REG_RIP] += 2;
}

__attribute__((constructor)) static void start_trapping(void) {
    struct sigaction action = {.sa_sigaction = answer, .sa_flags = SA_SIGINFO};
    if (sigaction(SIGSEGV, &action, NULL) || syscall(SYS_arch_prctl, ARCH_SET_CPUID, 0)) abort();
}
