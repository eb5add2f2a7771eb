/* Reads from /proc and /sys. */
#pragma once

#include <stddef.h>
#include <stdint.h>

#define CHANNEL_NAME "org.rtpart.agent.0"

/* Reads at most `size` - 1 bytes of `path` into `text`, removes a trailing newline, and returns `text`.
 * `text` is empty if the file cannot be read. */
char *files_read_text(const char *path, char *text, size_t size);
/* Returns MemAvailable in bytes, or 0 if it cannot be read. */
uint64_t files_read_available_memory(void);
/* Opens the virtio-serial port named CHANNEL_NAME, without udev's symlinks: finds it in the sysfs `class_directory`
 * and opens its node in `device_directory`. Returns a non-blocking descriptor that the caller closes, or -1. */
[[nodiscard]] int files_open_channel(const char *class_directory, const char *device_directory);
