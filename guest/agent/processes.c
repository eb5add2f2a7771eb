#include "agent/processes.h"

#include <dirent.h>
#include <stdckdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "common/files.h"

struct process_table {
    struct process *rows;
    size_t count, capacity;
};

[[nodiscard]] static bool read_process(pid_t pid, struct process *process)
{
    char path[32], text[512];
    snprintf(path, sizeof path, "/proc/%d/stat", pid);
    const char *fields = strrchr(files_read_text(path, text, sizeof text), ')');
    int parent;
    unsigned long user, system, children_user, children_system;
    if (!fields || sscanf(fields, ") %*c %d %*d %*d %*d %*d %*u %*u %*u %*u %*u %lu %lu %lu %lu", &parent, &user,
                          &system, &children_user, &children_system) != 5)
        return false;
    *process = (struct process){pid, parent, user + system, children_user + children_system};
    return true;
}

[[nodiscard]] static bool reserve_row(struct process_table *table)
{
    if (table->count < table->capacity)
        return true;
    size_t capacity = 2 * table->capacity + 256, size;
    if (ckd_mul(&size, capacity, sizeof *table->rows))
        return false;
    struct process *rows = realloc(table->rows, size);
    if (!rows)
        return false;
    table->rows = rows;
    table->capacity = capacity;
    return true;
}

/* The kernel lists /proc in ascending order of PID. */
static struct process_table read_table(void)
{
    struct process_table table = {0};
    DIR *directory = opendir("/proc");
    if (!directory)
        return table;
    for (const struct dirent *entry; (entry = readdir(directory)) && reserve_row(&table);) {
        pid_t pid = atoi(entry->d_name);
        if (pid > 0 && read_process(pid, &table.rows[table.count]))
            table.count++;
    }
    closedir(directory);
    return table;
}

static int compare_pid(const void *pid, const void *row)
{
    return *(const pid_t *)pid - ((const struct process *)row)->pid;
}

static bool is_in_tree(const struct process_table *table, const struct process *process, pid_t root)
{
    /* The table is not read atomically, so a reused PID can form a cycle. */
    for (size_t depth = 0; process && depth < table->count; depth++) {
        if (process->pid == root)
            return true;
        process = bsearch(&process->parent, table->rows, table->count, sizeof *table->rows, compare_pid);
    }
    return false;
}

void processes_visit_tree(pid_t root, void (*visit)(const struct process *, void *context), void *context)
{
    struct process_table table = read_table();
    for (size_t index = 0; index < table.count; index++) {
        if (is_in_tree(&table, &table.rows[index], root))
            visit(&table.rows[index], context);
    }
    free(table.rows);
}
