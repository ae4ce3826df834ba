#ifndef FERRULE_HOSTS_STANDALONE_H
#define FERRULE_HOSTS_STANDALONE_H

enum { MOST_THREADS = 1024 };

/* cores.c. Those that the process may keep busy, by its affinity and its container's quota. */
int usable_cores(void);

/* pool.c */
void pool_parallel(int workers, void (*run)(void *data, int worker), void *data);

#endif
