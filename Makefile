# A thin front for CMake.
#
#   make                build/penstock and libpenstock, for a GPU if there is nvcc or ROCm
#   make demo           install what is missing, build, download a small model and stream an answer
#   make install        install what make built, under PREFIX
#   make package        a .deb and a tarball in build-package, for NVIDIA cards from sm_80 to sm_120
#   make test           install what is missing, build and run the tests
#   make test-clients   the same for the tests that point lm-eval and guidellm at a server
#   make test-peers     the same for those that compare with llama.cpp's programs, which it compiles
#   make lint           the formatters' checks, the linters, the layering rules and the names in docs
#   make format         reformat the sources
#   make docs           rewrite the tables in docs/settings.md from the code
#   make clean          delete the build folder

BUILD ?= build
JOBS ?= $(shell nproc 2>/dev/null || sysctl -n hw.ncpu)
# For example CMAKE_FLAGS=-DPENSTOCK_GPU=none. The build folder remembers them.
CMAKE_FLAGS ?=
PREFIX ?= /usr/local
MODEL ?= HuggingFaceTB/SmolLM2-135M-Instruct
QUESTION ?= Give me three short tips for sleeping well.
export BUILD JOBS MODEL QUESTION

CONFIGURE = cmake -S . -B "$(BUILD)" --log-level=NOTICE $(CMAKE_FLAGS)
# Without this make's flags, so that the inner one runs its own number of jobs.
COMPILE = env -u MAKEFLAGS -u MAKELEVEL cmake --build "$(BUILD)" --parallel $(JOBS)

.PHONY: all demo install package test test-clients test-peers lint format docs clean
.NOTPARALLEL:

all:
	@scripts/packages.sh require build
	$(CONFIGURE)
	$(COMPILE) --target penstock penstock_shared penstock_manual

demo:
	@scripts/packages.sh install build download
	$(CONFIGURE)
	$(COMPILE) --target penstock
	@printf '\n> %s\n\n' "$$QUESTION"
	@"$(BUILD)/penstock" generate -m "$$MODEL" -p "$$QUESTION" -n 256
	@printf '\nTo chat: %s run %s\n' "$(BUILD)/penstock" "$$MODEL"

install:
	cmake --install "$(BUILD)" --prefix "$(PREFIX)"

# A folder of its own, so that the usual build doesn't remember these targets.
package: BUILD = build-package
package:
	@scripts/packages.sh require build package
	cmake -S . -B "$(BUILD)" --log-level=NOTICE -C cmake/release.cmake $(CMAKE_FLAGS)
	$(COMPILE) --target package_contents
	cpack --config "$(BUILD)/CPackConfig.cmake" -B "$(BUILD)"

test:
	@scripts/packages.sh install build download test package
	$(CONFIGURE) -DPENSTOCK_TESTS=ON
	$(COMPILE)
	ctest --test-dir "$(BUILD)" --parallel $(JOBS) --output-on-failure --no-tests=error
	scripts/python.sh test -m pytest

test-clients:
	@scripts/packages.sh install build download test
	$(CONFIGURE)
	$(COMPILE) --target penstock
	scripts/python.sh clients -m pytest -o pythonpath=tests/python tests/clients

test-peers:
	@scripts/packages.sh install build download test
	$(CONFIGURE) -DPENSTOCK_TESTS=ON
	$(COMPILE) --target penstock logits plan tokenize
	scripts/python.sh test -m pytest -o pythonpath=tests/python -s tests/peers

lint:
	@scripts/packages.sh install build download test lint
	scripts/lint.sh check

format:
	@scripts/packages.sh install download lint
	scripts/lint.sh format

docs:
	$(CONFIGURE) -DPENSTOCK_TESTS=ON
	$(COMPILE) --target settings_doc
	sed -i '/^<!-- make docs/q' docs/settings.md
	"$(BUILD)/tests/settings_doc" >> docs/settings.md

clean:
	if [ -f "$(BUILD)/CMakeCache.txt" ] && [ ! -f "$(BUILD)/CMakeLists.txt" ]; then rm -rf "$(BUILD)"; fi
