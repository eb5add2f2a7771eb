#include <stdio.h>
#include <stdlib.h>
#include <sys/stat.h>
#include <unistd.h>

#include "common/files.h"
#include "tests/check.h"

static void write_file(const char *path, const char *text)
{
    FILE *file = fopen(path, "w");
    CHECK(file && fputs(text, file) >= 0 && fclose(file) == 0);
}

TEST(channel_opens_once_port_name_matches)
{
    char directory[] = "/tmp/rtpart-ports-XXXXXX", first_byte;
    CHECK(mkdtemp(directory) && chdir(directory) == 0);
    CHECK(files_open_channel("ports", ".") == -1);
    CHECK(mkdir("ports", 0700) == 0 && mkdir("ports/a", 0700) == 0 && mkdir("ports/b", 0700) == 0);
    write_file("a", "a");
    write_file("b", "b");
    write_file("ports/a/name", CHANNEL_NAME "1\n");
    CHECK(files_open_channel("ports", ".") == -1);
    write_file("ports/b/name", CHANNEL_NAME "\n");
    int port_fd = files_open_channel("ports", ".");
    CHECK(read(port_fd, &first_byte, 1) == 1 && first_byte == 'b');
    close(port_fd);
    const char *created_paths[] = {"a", "b", "ports/a/name", "ports/b/name", "ports/a", "ports/b", "ports", directory};
    for (size_t i = 0; i < sizeof created_paths / sizeof *created_paths; i++)
        CHECK(remove(created_paths[i]) == 0);
    CHECK(chdir("/") == 0);
}
