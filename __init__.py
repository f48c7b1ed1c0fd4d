"""The scene daemon for vehicles. Subscribers start at `roadscene.runtime.client`."""

import os

# Libraries read these as they load, and this file runs before any module of the package.
for _name, _value in {
    "ORT_DISABLE_TELEMETRY": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "OPENCV_IO_MAX_IMAGE_PIXELS": "100000000",
    "OPENCV_FFMPEG_IS_THREAD_SAFE": "1",  # or one camera that hangs as it opens would hold up the others
    "OPENCV_FFMPEG_LOGLEVEL": "-8",  # its messages repeat a camera's address, password included
    "OPENCV_LOG_LEVEL": "SILENT",
}.items():
    os.environ.setdefault(_name, _value)
