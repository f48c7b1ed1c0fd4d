// The C++17 client of the roadscene daemon. docs/subscribe.md describes it.
#pragma once

#include <algorithm>
#include <chrono>
#include <cmath>
#include <cstdint>
#include <limits>
#include <map>
#include <optional>
#include <stdexcept>
#include <string>
#include <utility>

#include <nlohmann/json.hpp>
#include <zmq.hpp>

namespace roadscene {

using Seconds = std::chrono::duration<double>;
using Labels = std::map<std::string, std::string>;  // class by attribute

inline constexpr const char* default_endpoint = "tcp://127.0.0.1:5556";

// A refusal by the daemon, or no answer from it.
struct Error : std::runtime_error {
    using std::runtime_error::runtime_error;
};

// For CURVE. Each is the 40 characters in a ZeroMQ certificate.
struct Keys {
    std::string server, client_public, client_secret;
};

// A message of the topic `scene/CAMERA/ATTRIBUTE`.
struct Scene {
    std::string run, camera, attribute, model;
    std::int64_t seq = 0, captured_ns = 0;
    double time = 0, latency_ms = 0;
    double interval_ms = 0;  // between this camera's messages, where it has a rate
    bool valid = false;
    std::optional<std::string> reason;  // why it is not valid
    std::optional<std::string> label;   // none when unsure or not valid
    std::optional<double> confidence;
    std::optional<std::int64_t> since_ns;
    std::optional<std::int64_t> stamp_ns;  // the source's own time for the frame
    std::optional<bool> familiar;          // none where the model cannot say
    std::map<std::string, double> probs;
};

struct Labelled {
    std::int64_t id = 0, frames = 0;
};

struct Outcome {
    std::string outcome, reason, version;
};

NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Labelled, id, frames)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Outcome, outcome, reason, version)

namespace detail {

// On Linux this is CLOCK_MONOTONIC, the clock of `captured_ns`.
inline std::int64_t now_ns() {
    return std::chrono::nanoseconds(std::chrono::steady_clock::now().time_since_epoch()).count();
}

template <typename T>
std::optional<T> nullable(const nlohmann::json& value) {
    return value.is_null() ? std::nullopt : std::optional<T>(value.get<T>());
}

inline zmq::socket_t connect(zmq::context_t& context, zmq::socket_type type, const std::string& endpoint,
                             const std::optional<Keys>& keys) {
    zmq::socket_t socket(context, type);
    socket.set(zmq::sockopt::linger, 0);
    try {
        if (keys) {
            socket.set(zmq::sockopt::curve_serverkey, keys->server);
            socket.set(zmq::sockopt::curve_publickey, keys->client_public);
            socket.set(zmq::sockopt::curve_secretkey, keys->client_secret);
        }
        socket.connect(endpoint);
    } catch (const zmq::error_t& error) {
        throw Error("cannot connect to " + endpoint + ": " + error.what());
    }
    return socket;
}

inline bool readable(zmq::socket_t& socket, Seconds wait) {
    zmq::pollitem_t item{socket.handle(), 0, ZMQ_POLLIN, 0};
    const auto milliseconds = static_cast<long>(std::ceil(1000 * std::clamp(wait.count(), 0.0, 1e6)));
    return zmq_poll(&item, 1, milliseconds) > 0;  // a signal ends the wait, and is no error
}

inline zmq::message_t read(zmq::socket_t& socket) {
    zmq::message_t message;
    (void)socket.recv(message);
    return message;
}

inline nlohmann::json json_of(const zmq::message_t& message) {
    const auto *begin = message.data<char>(), *end = begin + message.size();
    return nlohmann::json::parse(std::find(begin, end, '{'), end);
}

}  // namespace detail

inline void from_json(const nlohmann::json& json, Scene& scene) {
    json.at("run").get_to(scene.run);
    json.at("camera").get_to(scene.camera);
    json.at("attribute").get_to(scene.attribute);
    json.at("model").get_to(scene.model);
    json.at("seq").get_to(scene.seq);
    json.at("captured_ns").get_to(scene.captured_ns);
    json.at("time").get_to(scene.time);
    json.at("latency_ms").get_to(scene.latency_ms);
    scene.interval_ms = json.value("interval_ms", 0.0);
    json.at("valid").get_to(scene.valid);
    scene.reason = detail::nullable<std::string>(json.at("reason"));
    scene.label = detail::nullable<std::string>(json.at("label"));
    scene.confidence = detail::nullable<double>(json.at("confidence"));
    scene.since_ns = detail::nullable<std::int64_t>(json.at("since_ns"));
    scene.stamp_ns = detail::nullable<std::int64_t>(json.value("stamp_ns", nlohmann::json()));
    scene.familiar = detail::nullable<bool>(json.value("familiar", nlohmann::json()));
    scene.probs = detail::nullable<decltype(scene.probs)>(json.at("probs")).value_or(decltype(scene.probs){});
}

// Every attribute of every camera. It belongs to one thread.
class Subscriber {
public:
    // Give `same_host = false` where loopback is a tunnel.
    explicit Subscriber(const std::string& endpoint = default_endpoint, const std::optional<Keys>& keys = {},
                        std::optional<bool> same_host = {})
        : endpoint_(endpoint), keys_(keys), same_host_(same_host.value_or(is_local(endpoint))) {
        connect();
    }

    // The next message, if one comes in time.
    std::optional<Scene> receive(Seconds timeout) {
        const auto deadline = std::chrono::steady_clock::now() + timeout;
        for (;;) {
            const auto before_ns = detail::now_ns();
            const Seconds left = deadline - std::chrono::steady_clock::now();
            if (detail::readable(socket_, std::min(left, longest_wait))) {
                heard_ns_ = detail::now_ns();
                const auto message = detail::read(socket_);
                if (message.to_string_view().rfind(heartbeat, 0) == 0) continue;
                return remember(detail::json_of(message).get<Scene>(), heard_ns_ - before_ns);
            }
            // A host that loses power closes no connection, so silence is the only sign.
            if (endpoint_.rfind("tcp://", 0) == 0 && detail::now_ns() - heard_ns_ > silence_ns) connect();
            if (left <= longest_wait) return std::nullopt;
        }
    }

    // The newest message if it is fresh, or else the next fresh one to come within `wait`. None means stale.
    // By default a message is fresh for half a second, plus the interval of a camera that has a rate.
    std::optional<Scene> latest(const std::string& attribute, std::optional<Seconds> max_age = {},
                                const std::string& camera = "front", Seconds wait = Seconds(0.5)) {
        const auto deadline = std::chrono::steady_clock::now() + wait;
        for (;;) {
            while (receive(Seconds(0))) {
            }
            const auto found = newest_.find({camera, attribute});
            if (found != newest_.end()) {
                const Scene& scene = found->second;
                if (age(scene) <= max_age.value_or(Seconds(0.5 + scene.interval_ms / 1000))) return scene;
            }
            const Seconds left = deadline - std::chrono::steady_clock::now();
            if (left <= Seconds(0)) return std::nullopt;
            receive(left);
        }
    }

    // Since capture. On another host it goes by the quickest arrival seen, and is infinite until there is one.
    Seconds age(const Scene& scene) const {
        if (!same_host_ && scene.run != run_) return Seconds(unknown);
        const double age_ns = detail::now_ns() - scene.captured_ns - (same_host_ ? 0 : offset_ns_);
        return Seconds(age_ns >= 0 ? age_ns / 1e9 : unknown);
    }

private:
    static constexpr double unknown = std::numeric_limits<double>::infinity();
    static constexpr double quiet_ns = 3e6;  // a message that follows this much silence was not waiting in a buffer

    // The daemon sends its status every second. ZeroMQ's own heartbeats abort the process of a subscriber that has
    // stopped reading, if the publisher then goes away.
    static constexpr const char* heartbeat = "status ";
    static constexpr std::int64_t silence_ns = 3'000'000'000;
    static constexpr Seconds longest_wait{1};

    void connect() {
        socket_ = detail::connect(context_, zmq::socket_type::sub, endpoint_, keys_);
        socket_.set(zmq::sockopt::subscribe, "scene/");
        socket_.set(zmq::sockopt::subscribe, heartbeat);
        heard_ns_ = detail::now_ns();
    }

    Scene remember(const Scene& scene, double waited_ns) {
        if (scene.run != run_) {
            run_ = scene.run;
            offset_ns_ = unknown;
        }
        if (waited_ns >= quiet_ns) {
            // The allowance lets the two clocks drift apart.
            offset_ns_ = std::min(offset_ns_ + waited_ns / 1000, heard_ns_ - scene.captured_ns - scene.latency_ms * 1e6);
        }
        return newest_[{scene.camera, scene.attribute}] = scene;
    }

    static bool is_local(const std::string& endpoint) {
        const auto prefixes = {"ipc://", "tcp://127.", "tcp://localhost:"};
        return std::any_of(prefixes.begin(), prefixes.end(), [&](auto prefix) { return endpoint.rfind(prefix, 0) == 0; });
    }

    zmq::context_t context_;
    zmq::socket_t socket_;
    std::string endpoint_;
    std::optional<Keys> keys_;
    bool same_host_;
    std::int64_t heard_ns_ = 0;
    std::string run_;
    double offset_ns_ = unknown;  // from the daemon's clock to this one
    std::map<std::pair<std::string, std::string>, Scene> newest_;
};

// Commands to a daemon, by its state folder or by an endpoint. Each throws `Error` on a refusal.
class Control {
public:
    explicit Control(const std::string& where, std::optional<Keys> keys = {}, Seconds timeout = Seconds(30))
        : endpoint_(where.find("://") == std::string::npos ? "ipc://" + where + "/control.sock" : where),
          keys_(std::move(keys)),
          timeout_(timeout) {}

    // The label is on disk when these return. With no camera, it is for all of them.
    Labelled label(const Labels& labels, const std::string& origin, Seconds last, const std::string& camera = "") {
        return label_span({{"last_s", last.count()}}, labels, origin, camera);
    }

    Labelled label(const Labels& labels, const std::string& origin, std::int64_t from_ns, std::int64_t to_ns,
                   const std::string& camera = "") {
        return label_span({{"from_ns", from_ns}, {"to_ns", to_ns}}, labels, origin, camera);
    }

    // Waits for as long as the update takes, and the daemon lives.
    Outcome update() {
        const auto run = status().at("run");
        auto socket = sent({{"op", "update"}});
        while (!detail::readable(socket, Seconds(1))) {
            if (status().at("run") != run) throw Error("the daemon restarted during the update; try it again");
        }
        return reply(socket).get<Outcome>();
    }

    void start_update() { request({{"op", "update"}, {"wait", false}}); }
    void parked(bool value) { request({{"op", "parked"}, {"value", value}}); }
    Outcome rollback() { return request({{"op", "rollback"}}).get<Outcome>(); }
    nlohmann::json status() { return request({{"op", "status"}}); }

    nlohmann::json request(const nlohmann::json& body) {
        auto socket = sent(body);
        return reply(socket);
    }

private:
    Labelled label_span(nlohmann::json body, const Labels& labels, const std::string& origin, const std::string& camera) {
        body.update({{"op", "label"}, {"labels", labels}, {"origin", origin}});
        if (!camera.empty()) body["camera"] = camera;
        return request(body).get<Labelled>();
    }

    // A socket for each request, since a REQ socket that has timed out cannot be used again.
    zmq::socket_t sent(const nlohmann::json& body) {
        auto socket = detail::connect(context_, zmq::socket_type::req, endpoint_, keys_);
        socket.send(zmq::message_t(body.dump()), zmq::send_flags::none);
        return socket;
    }

    nlohmann::json reply(zmq::socket_t& socket) {
        const auto deadline = std::chrono::steady_clock::now() + timeout_;
        while (!detail::readable(socket, deadline - std::chrono::steady_clock::now())) {
            if (std::chrono::steady_clock::now() >= deadline) throw Error("no daemon answered at " + endpoint_);
        }
        auto answer = detail::json_of(detail::read(socket));
        if (!answer.at("ok").get<bool>()) throw Error(answer.at("error").get<std::string>());
        return answer;
    }

    zmq::context_t context_;
    std::string endpoint_;
    std::optional<Keys> keys_;
    Seconds timeout_;
};

}  // namespace roadscene
