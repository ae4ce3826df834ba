/* What the process's control groups allow it, as a container's do. Each group above its own limits it too. */
#include "context.h"

#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

/* The number at this place among the file's first words. 0 if there is none, as for "max". */
static int64_t number_in(const char *folder, const char *name, int place) {
    char path[PATH_MAX + 32], line[64] = "", *next = line;
    (void)snprintf(path, sizeof path, "%s/%s", folder, name);
    FILE *file = fopen(path, "re");
    if (!file) return 0;
    if (!fgets(line, sizeof line, file)) *line = '\0';
    (void)fclose(file);
    int64_t number = 0;
    for (int i = 0; i <= place; i++) number = strtoll(next, &next, 10);
    return number;
}

static void limit_cores(fr_limits *limits, int64_t quota, int64_t period) {
    if (quota > 0 && period > 0) limits->cores = fr_min(limits->cores, (quota - 1) / period + 1);
}

static void limit_bytes(fr_limits *limits, int64_t bytes) {
    if (bytes > 0) limits->bytes = fr_min(limits->bytes, bytes);
}

static void read_group(fr_limits *limits, const char *folder) {
    limit_cores(limits, number_in(folder, "cpu.max", 0), number_in(folder, "cpu.max", 1));
    limit_cores(limits, number_in(folder, "cpu.cfs_quota_us", 0), number_in(folder, "cpu.cfs_period_us", 0));
    limit_bytes(limits, number_in(folder, "memory.max", 0));
    limit_bytes(limits, number_in(folder, "memory.limit_in_bytes", 0));
}

/* A line is number:controllers:path. Version 2 has no controllers there, and no folder for them. */
static void read_hierarchy(fr_limits *limits, const char *root, char *line) {
    char folder[PATH_MAX], *controllers = strchr(line, ':'),
                           *path = controllers ? strchr(++controllers, ':') : NULL;
    if (!path) return;
    *path++ = '\0', path[strcspn(path, "\n")] = '\0';
    for (char *end = path + strlen(path); end; end = strrchr(path, '/')) {
        *end = '\0';
        if (snprintf(folder, sizeof folder, "%s/sys/fs/cgroup/%s%s", root, controllers, path) < PATH_MAX)
            read_group(limits, folder);
    }
}

fr_limits fr_read_limits(const char *root) {
    fr_limits limits = {INT_MAX, (int64_t)sysconf(_SC_PHYS_PAGES) * sysconf(_SC_PAGESIZE)};
    char line[PATH_MAX];
    (void)snprintf(line, sizeof line, "%s/proc/self/cgroup", root);
    FILE *file = fopen(line, "re");
    if (!file) return limits;
    while (fgets(line, sizeof line, file)) read_hierarchy(&limits, root, line);
    (void)fclose(file);
    return limits;
}
