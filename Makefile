# `make demo` and `make test` each set up what they need, inside this directory.

PYTHON ?= python3
# rclpy and h5py have no build for a later Python.
PINNED_PYTHON := $(shell cat .python-version)
# Stock LeRobot runs on no later Python, and holds back PyAV, OpenCV and NumPy, so it has an environment of its own.
LEROBOT_PYTHON := 3.13
UV := .tools/bin/uv
BIN := .venv/bin
LEROBOT_BIN := .venv-lerobot/bin
INSTALL := $(UV) pip install --quiet
COMPILE := $(UV) pip compile --quiet pyproject.toml --upgrade --no-header --no-annotate
PACKAGING := pyproject.toml setup.py .python-version
# A sourced ROS brings its own rclpy, which works only with the Python that it was built for.
SOURCED_ROS := $(AMENT_PREFIX_PATH)
# The tests use the pinned ROS wheels, so they must not see a sourced one. They cache bytecode on first import, which
# takes far less time than compiling all of torch and Ray at installation.
ISOLATED := env -u PYTHONPATH -u AMENT_PREFIX_PATH -u LD_LIBRARY_PATH -u PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-fast docs lint setup browser benchmarks constraints clean

demo: .venv-demo/ready
	.venv-demo/bin/clapboard demo --out demo

# Tests of live nodes mostly wait, so two run at a time. They run apart from the tests that keep both cores busy,
# because a starved node loses messages.
test:
	$(MAKE) --no-print-directory --output-sync -j 2 lint setup browser
	$(ISOLATED) $(BIN)/pytest -q -n 2 --dist loadfile -m "not ros and not lerobot"
	$(ISOLATED) $(BIN)/pytest -q -n 2 --dist worksteal -m "ros and not lerobot"
	$(ISOLATED) $(LEROBOT_BIN)/pytest -q -n 2 --dist loadfile -m lerobot

# The tests that need no ROS, LeRobot or browser, and take under half a second each.
test-fast: .venv/ready
	$(ISOLATED) $(BIN)/pytest -q -n 2 --dist loadfile -m "not (slow or ros or lerobot or browser)"

docs: .venv/ready
	$(BIN)/python -m tools.reference

lint: .venv/ready
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(ISOLATED) $(BIN)/mypy
	$(ISOLATED) $(BIN)/lint-imports

setup: .venv/ready .venv-lerobot/ready

benchmarks: setup
	$(ISOLATED) $(BIN)/python -m benchmarks

browser: .venv/ready
	@command -v chromium >/dev/null || command -v chromium-browser >/dev/null || \
	if [ "$$(id -u)" = 0 ] && grep -qx ID=debian /etc/os-release; \
	then apt-get update -qq && DEBIAN_FRONTEND=noninteractive apt-get install -qqy --no-install-recommends chromium fonts-dejavu-core; \
	else $(BIN)/playwright install chromium; fi

$(UV):
	$(PYTHON) -m venv .tools
	.tools/bin/pip install --quiet uv

.venv-demo/ready: $(PACKAGING) constraints.txt | $(UV)
	$(UV) venv --quiet --clear --python $(if $(SOURCED_ROS),$(PYTHON) --system-site-packages,$(PINNED_PYTHON)) .venv-demo
	$(INSTALL) --compile-bytecode --python .venv-demo --constraint constraints.txt --editable '.$(if $(SOURCED_ROS),,[ros])'
	touch $@

.venv/ready: $(PACKAGING) constraints.txt tests/robodm.txt | $(UV)
	$(UV) venv --quiet --clear --python $(PINNED_PYTHON) .venv
	$(INSTALL) --python .venv --constraint constraints.txt --editable '.[ros,ray,dev]'
	$(INSTALL) --python .venv --no-deps --target .venv/robodm -r tests/robodm.txt
	touch $@

# It waits for .venv, since two builds in one directory would clash.
# Under pyenv, uv finds an installed Python only when PYENV_VERSION or .python-version names it.
.venv-lerobot/ready: $(PACKAGING) tests/lerobot-constraints.txt tests/old-lerobot.txt | .venv/ready
	PYENV_VERSION=$(LEROBOT_PYTHON) $(UV) venv --quiet --clear --python $(LEROBOT_PYTHON) .venv-lerobot
	$(INSTALL) --python .venv-lerobot --constraint tests/lerobot-constraints.txt --editable '.[ros,lerobot,dev]'
	$(INSTALL) --python .venv-lerobot --no-deps --target .venv-lerobot/old-lerobot -r tests/old-lerobot.txt
	touch $@

constraints: | $(UV)
	$(COMPILE) --extra ros --extra ray --extra dev --universal --python-version 3.10 --output-file constraints.txt
	$(COMPILE) --extra ros --extra lerobot --extra dev --python-version $(LEROBOT_PYTHON) \
	--output-file tests/lerobot-constraints.txt

clean:
	rm -rf .tools .venv .venv-lerobot .venv-demo build ros2_ws/build ros2_ws/install ros2_ws/log
