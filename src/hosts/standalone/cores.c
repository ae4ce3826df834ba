#define _GNU_SOURCE
#include "standalone.h"

#include <ferrule/tensor.h>
#include <sched.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

/* The number at this place among the file's first words, or 0. */
static long number_in(const char *path, int place) {
    char line[64] = "", *next = line;
    FILE *file = fopen(path, "re");
    if (!file) return 0;
    if (!fgets(line, sizeof line, file)) *line = '\0';
    (void)fclose(file);
    long number = 0;
    for (int i = 0; i <= place; i++) number = strtol(next, &next, 10);
    return number;
}

/* A core's second hardware thread adds nothing to work that is bound by memory or by its vector units. */
static int64_t physical_cores(void) {
    cpu_set_t allowed, cores;
    if (sched_getaffinity(0, sizeof allowed, &allowed) != 0) return sysconf(_SC_NPROCESSORS_ONLN);
    CPU_ZERO(&cores);
    for (int cpu = 0; cpu < CPU_SETSIZE; cpu++) {
        if (!CPU_ISSET(cpu, &allowed)) continue;
        char path[96];
        (void)snprintf(path, sizeof path, "/sys/devices/system/cpu/cpu%d/topology/thread_siblings_list", cpu);
        CPU_SET(access(path, R_OK) == 0 ? number_in(path, 0) : cpu, &cores);
    }
    return CPU_COUNT(&cores);
}

static int64_t within_quota(int64_t cores, long quota, long period) {
    return quota > 0 && period > 0 ? fr_min(cores, fr_ceil_div(quota, period)) : cores;
}

int usable_cores(void) {
    const char *both = "/sys/fs/cgroup/cpu.max";
    const int64_t cores = within_quota(physical_cores(), number_in(both, 0), number_in(both, 1));
    return (int)fr_max(within_quota(cores, number_in("/sys/fs/cgroup/cpu/cpu.cfs_quota_us", 0),
                                    number_in("/sys/fs/cgroup/cpu/cpu.cfs_period_us", 0)),
                       1);
}
