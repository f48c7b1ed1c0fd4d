// Against the real daemon: client_test ENDPOINT STATE PID
#include <csignal>
#include <iostream>
#include <thread>

#include <roadscene/client.hpp>

using namespace std::chrono_literals;

#define CHECK(condition) \
    if (!(condition)) throw std::logic_error("line " + std::to_string(__LINE__) + ": " #condition)

template <typename Action>
bool refused(Action action, const std::string& cause) {
    try {
        action();
    } catch (const roadscene::Error& error) {
        return std::string(error.what()).find(cause) != std::string::npos;
    }
    return false;
}

// A host that has lost power leaves its connections open and silent, as this publisher does.
void check_that_a_silent_connection_is_replaced() {
    zmq::context_t context;
    zmq::socket_t silent(context, zmq::socket_type::xpub);
    silent.set(zmq::sockopt::xpub_verbose, 1);
    silent.bind("tcp://127.0.0.1:*");
    roadscene::Subscriber subscriber(silent.get(zmq::sockopt::last_endpoint));
    CHECK(!subscriber.receive(5s));
    int subscriptions = 0;
    while (roadscene::detail::readable(silent, 200ms)) {
        subscriptions += roadscene::detail::read(silent).to_string() == "\1scene/";
    }
    CHECK(subscriptions == 2);
}

int main(int, char** argv) try {
    const pid_t daemon = std::stoi(argv[3]);
    roadscene::Subscriber local(argv[1]), remote(argv[1], {}, false);
    const auto first = local.latest("time_of_day", 5s, "front", 300s);
    CHECK(first && first->valid && first->probs.count("night") && first->confidence && !first->reason);
    CHECK(!local.latest("time_of_day", 5s, "rear", 100ms));

    std::this_thread::sleep_for(2s);
    for (auto* subscriber : {&local, &remote}) {
        const auto fresh = subscriber->latest("time_of_day", 1s, "front", 30s);
        CHECK(fresh && fresh->captured_ns > first->captured_ns + 900'000'000);
    }

    roadscene::Control control(argv[2]);
    CHECK(control.label({{"weather", "clear"}}, "test", 60s).frames > 0);
    CHECK(control.label({{"scene", "highway"}}, "map", first->captured_ns, roadscene::detail::now_ns(), "front").id == 2);
    CHECK(refused([&] { control.label({{"weather", "hail"}}, "test", 5s); }, "use one of"));
    CHECK(control.status().at("buffer").at("labelled") > 0);
    control.parked(true);
    const auto outcome = control.update();
    CHECK(outcome.outcome == "skipped" && outcome.version == first->model);
    CHECK(refused([&] { control.rollback(); }, "nothing to roll back"));

    check_that_a_silent_connection_is_replaced();

    kill(daemon, SIGSTOP);
    std::this_thread::sleep_for(600ms);
    CHECK(!local.latest("time_of_day") && !remote.latest("time_of_day"));
    CHECK(refused([&] { roadscene::Control(argv[2], {}, 200ms).status(); }, "no daemon answered"));
} catch (const std::exception& error) {
    std::cerr << error.what() << '\n';
    return 1;
}
