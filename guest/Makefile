BUILD := ../build
CFLAGS ?= -O2
FUZZ_CC ?= clang-22
STRICT := -std=c23 -D_GNU_SOURCE -Wall -Wextra -Werror -Wshadow -Wconversion -pthread -I.
HEADER_CHECK := -pedantic-errors -Wall -Wextra -Werror -fsyntax-only
# From the top layer to the bottom one. A directory includes headers only from itself and from those after it.
LAYERS := agent loop fieldbus protocol probe common
SOURCES := $(filter-out probe/rtpart.c,$(wildcard $(LAYERS:=/*.c)))
LIBRARY := $(wildcard probe/*.c) common/clock.c common/files.c
HEADERS := rtpart.h $(wildcard $(LAYERS:=/*.h))
TESTS := $(wildcard tests/test_*.c tests/fuzz_*.c) tests/check.c
# The tests replace main, the clock and the PMU registers.
TESTED := $(filter-out agent/main.c common/clock.c probe/pmu_register.c,$(SOURCES)) probe/rtpart.c \
	tests/simulated_clock.c

.PHONY: all lint test

all: $(BUILD)/rtpart-agent $(BUILD)/librtpart.a

$(BUILD)/rtpart-agent: $(SOURCES) $(HEADERS)
	mkdir -p $(BUILD)
	$(CC) $(STRICT) $(CFLAGS) -static -s -o $@.$$$$ $(SOURCES) && mv $@.$$$$ $@

# One object in which only rtpart_* is global, so that no internal symbol collides with one in the user's program.
$(BUILD)/librtpart.a: $(LIBRARY) $(HEADERS)
	mkdir -p $(BUILD)
	$(CC) $(filter-out -pthread,$(STRICT)) $(CFLAGS) -fPIC -r -nostdlib -o $(BUILD)/rtpart.o $(LIBRARY)
	objcopy --wildcard --keep-global-symbol='rtpart_*' $(BUILD)/rtpart.o
	$(AR) rcs $@ $(BUILD)/rtpart.o

$(BUILD)/agent-tests: $(TESTED) $(TESTS) $(HEADERS) $(wildcard tests/*.h)
	mkdir -p $(BUILD)
	$(CC) $(STRICT) -g -O1 -fsanitize=address,undefined -fno-sanitize-recover=all -o $@ $(TESTED) $(TESTS)

$(BUILD)/ring-tests: probe/probe.c probe/pmu.c common/files.c tests/check.c tests/simulated_clock.c \
		tests/test_probe.c tests/test_pmu.c $(HEADERS) tests/check.h
	mkdir -p $(BUILD)
	$(CC) $(STRICT) -g -O1 -fsanitize=thread -o $@ $(filter %.c,$^)

# For scripts/fuzz.
$(BUILD)/fuzz-%: tests/fuzz_%.c $(TESTED) $(HEADERS) $(wildcard tests/*.h)
	mkdir -p $(BUILD)
	$(FUZZ_CC) -std=c23 -D_GNU_SOURCE -pthread -I. -g -O1 -fsanitize=fuzzer,address,undefined -fno-sanitize-recover=all \
		-Dfuzz_$*=LLVMFuzzerTestOneInput -o $@ $< $(TESTED) probe/pmu_register.c

# The analyser needs a full compilation. Users' programs include rtpart.h, so it must stay valid in older standards.
lint: $(patsubst %.c,$(BUILD)/analysed/%.o,$(SOURCES) probe/rtpart.c)
	$(CC) -std=c99 $(HEADER_CHECK) -x c rtpart.h
	$(CXX) -std=c++11 $(HEADER_CHECK) -x c++ rtpart.h

$(BUILD)/analysed/%.o: %.c $(HEADERS)
	mkdir -p $(@D)
	$(CC) $(STRICT) -fanalyzer -c -o $@ $<

# Older sanitizer runtimes crash under the wide address randomisation of newer kernels.
test: $(BUILD)/agent-tests $(BUILD)/ring-tests
	sh tests/check_includes.sh $(LAYERS)
	setarch -R $(BUILD)/agent-tests
	setarch -R $(BUILD)/ring-tests
