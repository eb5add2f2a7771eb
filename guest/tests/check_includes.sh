#!/bin/sh
# Checks the includes of the directories in the arguments, which are ordered from the top layer to the bottom one.
# A file includes only rtpart.h and, by full path, headers of the same or a lower layer. Modules form no cycle.
set -eu

# Prints "includer included" for each quoted include, without the file extensions.
list_includes() {
    grep -r --include='*.[ch]' '^#include "' "$@" | sed -E 's/\.[ch]:#include "/ /; s/(\.h)?".*//'
}

list_includes "$@" | tsort >/dev/null
while [ $# -gt 0 ]; do
    if list_includes "$1" | grep -vE " (rtpart|($(echo "$@" | tr ' ' '|'))/[a-z_]+)\$"; then
        echo "$1/ may include only rtpart.h and, by full path, headers from: $*" >&2
        exit 1
    fi
    shift
done
