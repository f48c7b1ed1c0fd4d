# EXTRA is cpu, gpu or jetson.
EXTRA ?= cpu

# A Jetson needs its system's own Python. Elsewhere, prefer the release in .python-version if it is installed.
ifeq ($(EXTRA),jetson)
PYTHON ?= python3
else
PYTHON ?= $(shell command -v python$(file <.python-version) || echo python3)
endif

PYTEST = .venv/bin/pytest --numprocesses logical --maxprocesses 4 --dist loadfile

.PHONY: install demo test test-slow test-cameras test-ros test-ray lint cpp

install: .venv/$(EXTRA)

demo: install
	.venv/bin/roadscene demo

test: .venv/$(EXTRA),dev
	$(PYTEST) -m 'not gstreamer and not ros and not ray and not browser and not tutorial and not slow'

# In the order of their files, which starts the long tutorial early.
test-slow: .venv/$(EXTRA),dev
	$(PYTEST) --no-loadscope-reorder -m 'slow or browser or tutorial'

# Against a real RTSP server and the system's GStreamer, which .ci/run installs.
test-cameras: .venv/$(EXTRA),dev
	$(PYTEST) -m gstreamer

test-ros: .venv/$(EXTRA),dev
	.ci/ros-stack
	.venv/bin/pytest -m ros tests/ros

test-ray: .venv/$(EXTRA),dev
	.venv/bin/pytest -m ray tests/drives

lint: .venv/$(EXTRA),dev
	.venv/bin/ruff check .
	.venv/bin/ruff format --check .
	.venv/bin/pyright
	.venv/bin/lint-imports --no-cache

cpp: .venv/$(EXTRA),dev
	cmake -S . -B build/cpp
	cmake --build build/cpp --parallel 2
	cd build/cpp && ctest --output-on-failure --parallel 2

# A stamp file, named after the extras that it stands for.
.venv/$(EXTRA) .venv/$(EXTRA),dev: pyproject.toml
ifeq ($(EXTRA),jetson)
	$(PYTHON) scripts/install_jetson.py .venv --editable $(if $(findstring dev,$@),--dev)
else
	$(PYTHON) -m venv .venv
	.venv/bin/pip install --quiet --editable '.[$(@F)]'
endif
	touch $@
