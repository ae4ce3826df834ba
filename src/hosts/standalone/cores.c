#define _GNU_SOURCE
#include "standalone.h"

#include <ferrule/runtime.h>
#include <sched.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

/* The first of the hardware threads of its core. */
static long core_of(int cpu) {
    char path[96], line[32] = "";
    (void)snprintf(path, sizeof path, "/sys/devices/system/cpu/cpu%d/topology/thread_siblings_list", cpu);
    FILE *file = fopen(path, "re");
    if (!file) return cpu;
    const bool is_read = fgets(line, sizeof line, file);
    (void)fclose(file);
    return is_read ? strtol(line, NULL, 10) : cpu;
}

/* A core's second hardware thread adds nothing to work that is bound by memory or by its vector units. */
static int64_t physical_cores(void) {
    cpu_set_t allowed, cores;
    if (sched_getaffinity(0, sizeof allowed, &allowed) != 0) return sysconf(_SC_NPROCESSORS_ONLN);
    CPU_ZERO(&cores);
    for (int cpu = 0; cpu < CPU_SETSIZE; cpu++) {
        if (!CPU_ISSET(cpu, &allowed)) continue;
        const long core = core_of(cpu);
        CPU_SET(core, &cores);
    }
    return CPU_COUNT(&cores);
}

int usable_cores(void) { return (int)fr_max(fr_min(physical_cores(), fr_read_limits("").cores), 1); }
