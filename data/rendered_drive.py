"""The built-in drive: a rendered road that goes from day through dusk to night. No camera filmed it."""

import cv2
import numpy as np

WIDTH, HEIGHT, FPS = 640, 360, 20
DURATION_S = 12.0

_HORIZON = 0.52 * HEIGHT
_FOCAL_PX, _EYE_M, _SPEED_M_S = 420.0, 1.4, 22.0
_SKY_TOP = [(215, 140, 60), (125, 85, 70), (6, 4, 4)]  # BGR by day, at dusk and at night
_SKY_LOW = [(245, 205, 160), (95, 160, 235), (13, 15, 20)]
_LIGHT = [1.3, 0.42, 0.05]

Colour = tuple[float, float, float]


def render(seconds: float) -> np.ndarray:
    """The BGR frame at that time."""
    phase = float(np.interp(seconds / DURATION_S, [0.2, 0.3, 0.45, 0.55], [0, 1, 1, 2]))
    travelled = seconds * _SPEED_M_S
    top, low = ([np.interp(phase, [0, 1, 2], channel) for channel in zip(*sky)] for sky in (_SKY_TOP, _SKY_LOW))
    sky = np.linspace(top, low, int(_HORIZON)).astype(np.uint8)[:, None]
    frame = np.zeros((HEIGHT, WIDTH, 3), np.uint8)
    frame[: len(sky)] = sky
    light = float(np.interp(phase, [0, 1, 2], _LIGHT))

    def paint(corners: list[tuple[float, float, float]], colour: Colour, lit: float = light) -> None:
        points = np.array([_project(*corner) for corner in corners])
        cv2.fillPoly(frame, [(points * 16).astype(np.int32)], [c * lit for c in colour], cv2.LINE_AA, shift=4)

    def strip(left: float, right: float, near: float, far: float, colour: Colour, lit: float = light) -> None:
        paint([(left, 0, near), (right, 0, near), (right, 0, far), (left, 0, far)], colour, lit)

    def board(x: float, width: float, bottom: float, height: float, z: float, colour: Colour, lit: float) -> None:
        left, right, upper = x - width / 2, x + width / 2, bottom + height
        paint([(left, bottom, z), (right, bottom, z), (right, upper, z), (left, upper, z)], colour, lit)

    lamps: list[tuple[float, float, float, Colour]] = []
    frame[len(sky) :] = np.multiply((70, 115, 95), light)
    strip(-7, 7, 1, 900, (104, 102, 102))
    for x in (-5.6, 5.6):
        strip(x - 0.08, x + 0.08, 1, 900, (230, 230, 230), max(light, 0.25))
        paint([(1.3 * x, 0, 1), (1.3 * x, 0.8, 1), (1.3 * x, 0.8, 900), (1.3 * x, 0, 900)], (165, 170, 172))
    for step in range(30, -1, -1):
        z = step * 9 - travelled % 9 + 2
        random = np.random.default_rng(step + int(travelled // 9))
        for side in (-1, 1) if z > 1 else ():
            strip(1.85 * side - 0.07, 1.85 * side + 0.07, z, z + 3, (235, 235, 235), max(light, 0.35))
            if random.random() < 0.4:
                lamps.append((8.0 * side, 8, z, (110, 190, 255)))
            x, height = side * random.uniform(13, 22), random.uniform(4, 8)
            board(x, 0.4, 0, height, z, (35, 50, 65), light)
            for dx, dy, shade in random.uniform([-2, -2, 0.6], [2, 1.5, 1.3], (14, 3)):
                centre = tuple(map(round, _project(x + dx, height + dy, z)))
                leaves = [c * shade * light for c in (45, 92, 58)]
                cv2.circle(frame, centre, round(1.1 * _FOCAL_PX / z), leaves, -1, cv2.LINE_AA)
    for x, z, colour in (
        (-3.7, 34 - seconds, (190, 190, 195)),
        (0.1, 22, (50, 45, 140)),
        (3.7, 9 + seconds, (70, 55, 45)),
    ):
        board(x, 1.7, 0, 0.3, z, (15, 15, 15), light)
        board(x, 1.8, 0.25, 0.7, z, colour, light)
        board(x, 1.5, 0.95, 0.5, z, colour, light)
        board(x, 1.3, 1.0, 0.36, z, (45, 38, 32), light)
        for lamp in (-0.68, 0.68):
            board(x + lamp, 0.32, 0.7, 0.16, z, (40, 40, 255), 1.1 - 0.4 * light)
            lamps.append((x + lamp, 0.78, z, (40, 50, 255)))
    if phase > 1:
        frame = cv2.addWeighted(frame, 1, _glow(lamps), phase - 1, 0)
    grain = np.random.default_rng(round(seconds * FPS)).integers(0, round(1 + 6 * light), (HEIGHT, WIDTH, 1), np.uint8)
    return cv2.add(cv2.GaussianBlur(frame, (3, 3), 0), np.repeat(grain, 3, 2))


def _glow(lamps: list[tuple[float, float, float, Colour]]) -> np.ndarray:
    """Lamps as a camera sees them at night, and the headlights' pool on the road."""
    cores = np.zeros((HEIGHT, WIDTH, 3), np.uint8)
    for x, y, z, colour in lamps:
        cv2.circle(cores, tuple(map(round, _project(x, y, z))), round(2 + 80 / max(z, 8)), colour, -1, cv2.LINE_AA)
    haze = cv2.resize(cores, (WIDTH // 8, HEIGHT // 8), interpolation=cv2.INTER_AREA)
    cv2.ellipse(haze, (WIDTH // 16, HEIGHT // 10), (22, 6), 0, 0, 360, (18, 24, 28), -1)
    haze = cv2.resize(cv2.GaussianBlur(haze, (0, 0), 2), (WIDTH, HEIGHT))
    return cv2.addWeighted(cv2.GaussianBlur(cores, (0, 0), 2), 1.5, haze, 2, 0)


def _project(x: float, y: float, z: float) -> tuple[float, float]:
    """Metres right, up and ahead, to pixels."""
    return WIDTH / 2 + _FOCAL_PX * x / z, _HORIZON + _FOCAL_PX * (_EYE_M - y) / z
