#include "common/files.h"

#include <dirent.h>
#include <fcntl.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

char *files_read_text(const char *path, char *text, size_t size)
{
    ssize_t length = 0;
    int fd = open(path, O_RDONLY | O_CLOEXEC);
    if (fd >= 0) {
        length = read(fd, text, size - 1);
        close(fd);
    }
    if (length > 0 && text[length - 1] == '\n')
        length--;
    text[length > 0 ? length : 0] = '\0';
    return text;
}

uint64_t files_read_available_memory(void)
{
    char text[512];
    const char *line = strstr(files_read_text("/proc/meminfo", text, sizeof text), "MemAvailable:");
    return line ? strtoull(strchr(line, ':') + 1, nullptr, 10) << 10 : 0;
}

int files_open_channel(const char *class_directory, const char *device_directory)
{
    DIR *directory = opendir(class_directory);
    if (!directory)
        return -1;
    int port_fd = -1;
    for (const struct dirent *entry; port_fd < 0 && (entry = readdir(directory));) {
        char path[PATH_MAX], name[64];
        snprintf(path, sizeof path, "%s/%s/name", class_directory, entry->d_name);
        if (strcmp(files_read_text(path, name, sizeof name), CHANNEL_NAME) == 0) {
            snprintf(path, sizeof path, "%s/%s", device_directory, entry->d_name);
            port_fd = open(path, O_RDWR | O_NONBLOCK | O_CLOEXEC);
        }
    }
    closedir(directory);
    return port_fd;
}
