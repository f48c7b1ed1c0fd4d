// Prints the weather twice a second: weather [ENDPOINT [TIMES]]
#include <iostream>
#include <thread>

#include <roadscene/client.hpp>

int main(int argc, char** argv) {
    using namespace std::chrono_literals;
    roadscene::Subscriber subscriber(argc > 1 ? argv[1] : roadscene::default_endpoint);
    for (long done = 0; argc < 3 || done < std::stol(argv[2]); ++done) {
        const auto scene = subscriber.latest("weather", 500ms);
        if (!scene) {
            std::cout << "stale" << std::endl;
        } else if (!scene->valid) {
            std::cout << "not valid: " << *scene->reason << std::endl;
        } else {
            std::cout << scene->label.value_or("unsure") << " by model " << scene->model << std::endl;
        }
        std::this_thread::sleep_for(500ms);
    }
}
