# Replace this with your build. It compiles rtpart's example task with a period that an emulated host can meet.
PACKAGE := $(shell python3 -c 'import partitioner; print(partitioner.__path__[0])')
# An installed rtpart has the header and the library in _shipped/, and a checkout has them beside the package.
RTPART ?= $(or $(wildcard $(PACKAGE)/_shipped),$(PACKAGE)/..)

build/press: $(RTPART)/examples/own-loop/press.c
	mkdir -p build
	$(CC) -O2 -DPERIOD=20000000 -iquote $(RTPART)/guest $< $(RTPART)/build/librtpart.a -o $@
