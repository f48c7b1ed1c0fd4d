"""A real RTSP camera on loopback, for the system's Python, which has GStreamer's bindings.

It sends a clip, or else a road whose colour follows the monotonic clock, so that a test can tell an old frame.
"""

import argparse
import threading
import time

import gi
import numpy as np

gi.require_version("Gst", "1.0")
gi.require_version("GstRtspServer", "1.0")
from gi.repository import GLib, Gst, GstRtspServer  # noqa: E402

ENCODERS = {
    "h264": "x264enc tune=zerolatency speed-preset=ultrafast pass=qual",
    "h265": "x265enc tune=zerolatency speed-preset=ultrafast",
}


def stream_caps(codec):
    return f"video/x-{codec},stream-format=byte-stream,alignment=au"


def encoded(pictures, codec, width, height):
    """One group of pictures, which starts with a key frame. It is encoded once, and sent again and again."""
    raw = f"video/x-raw,format=BGR,width={pictures.shape[2]},height={pictures.shape[1]},framerate=25/1"
    pipeline = Gst.parse_launch(
        f"appsrc name=in format=time caps={raw} ! videoconvert ! videoscale add-borders=false ! "
        f"video/x-raw,format=I420,width={width},height={height} ! {ENCODERS[codec]} ! {stream_caps(codec)} ! "
        "appsink name=out sync=false"
    )
    pipeline.set_state(Gst.State.PLAYING)
    for number, picture in enumerate(pictures):
        buffer = Gst.Buffer.new_wrapped(picture.tobytes())
        buffer.pts = number * Gst.SECOND // 25
        pipeline.get_by_name("in").emit("push-buffer", buffer)
    pipeline.get_by_name("in").emit("end-of-stream")
    buffers = [pipeline.get_by_name("out").emit("pull-sample").get_buffer() for _ in pictures]
    packets = [buffer.extract_dup(0, buffer.get_size()) for buffer in buffers]
    pipeline.set_state(Gst.State.NULL)
    return packets


def film(source, groups, options):
    due = start = time.monotonic()
    while True:
        for packet in groups[int(due / options.seconds_per_road) % len(groups)]:
            time.sleep(max(due - time.monotonic(), 0))
            buffer = Gst.Buffer.new_wrapped(packet)
            buffer.pts = buffer.dts = int((due - start) * Gst.SECOND)
            if source.emit("push-buffer", buffer) != Gst.FlowReturn.OK and due - start > 1:
                return
            due += 1 / options.fps


def require_password(server, factory, password):
    token = GstRtspServer.RTSPToken()
    token.set_string("media.factory.role", "viewer")
    accounts = GstRtspServer.RTSPAuth()
    accounts.add_basic(GstRtspServer.RTSPAuth.make_basic("user", password), token)
    server.set_auth(accounts)
    permissions = GstRtspServer.RTSPPermissions()
    for action in ("access", "construct"):
        permissions.add_permission_for_role("viewer", f"media.factory.{action}", True)
    factory.set_permissions(permissions)


def serve(options):
    codec = options.codec
    payload = f"{codec}parse ! rtp{codec}pay name=pay0 pt=96 config-interval=-1"
    factory = GstRtspServer.RTSPMediaFactory()
    if options.clip:
        factory.set_launch(f'( filesrc location="{options.clip}" ! qtdemux ! {payload} )')
    else:
        groups = [encoded(pictures, codec, *options.size) for pictures in np.load(options.roads)]
        factory.set_launch(f"( appsrc name=camera is-live=true format=time caps={stream_caps(codec)} ! {payload} )")

        def start_filming(_, media):
            time.sleep(options.delay)
            source = media.get_element().get_by_name("camera")
            threading.Thread(target=film, args=(source, groups, options), daemon=True).start()

        factory.connect("media-configure", start_filming)
    server = GstRtspServer.RTSPServer(address="127.0.0.1", service=str(options.port))
    if options.password:
        require_password(server, factory, options.password)
    server.get_mount_points().add_factory("/road", factory)
    server.attach()
    print(server.get_bound_port(), flush=True)
    GLib.MainLoop().run()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--clip", help="an MP4 file in that codec")
    parser.add_argument("--roads", help="a NumPy file of BGR pictures: [roads, frames, height, width, 3]")
    parser.add_argument("--seconds-per-road", type=float, default=2)
    parser.add_argument("--codec", choices=ENCODERS, default="h264")
    parser.add_argument("--size", type=int, nargs=2, default=(320, 240))
    parser.add_argument("--fps", type=float, default=25)
    parser.add_argument("--port", type=int, default=0)
    parser.add_argument("--password", help="of the user `user`")
    parser.add_argument("--delay", type=float, default=0, help="seconds before it answers")
    Gst.init(None)
    serve(parser.parse_args())
