"""The CPU kernels of the `fused_cpu` back end, and what compiles and runs them."""
