// Preloaded into a node, this kills it just before its Nth sync, where N is $KILL_AT_SYNC.
//
// A sync lies between any two steps that must reach the disk in order, so some N stops the node after
// each step. The syncs of lanes are not counted, since a migration leaves lanes as they are.
#define _GNU_SOURCE
#include <limits.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/syscall.h>
#include <unistd.h>

static int count_and_sync(long call, int file) {
    static atomic_int count;
    char link[32], path[PATH_MAX] = {0};
    snprintf(link, sizeof link, "/proc/self/fd/%d", file);
    if (readlink(link, path, sizeof path - 1) < 0) abort();
    if (!strstr(path, "/lane-") && ++count == atoi(getenv("KILL_AT_SYNC"))) raise(SIGKILL);
    return syscall(call, file);
}

int fsync(int file) { return count_and_sync(SYS_fsync, file); }
int fdatasync(int file) { return count_and_sync(SYS_fdatasync, file); }
