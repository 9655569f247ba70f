/* Preloaded, it steps one process's wall clock by the seconds in the file $CLOCK_STEP, read at each call. */
#include <stdio.h>
#include <stdlib.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

int clock_gettime(clockid_t clock, struct timespec *now)
{
    int result = syscall(SYS_clock_gettime, clock, now);
    FILE *file = clock == CLOCK_REALTIME ? fopen(getenv("CLOCK_STEP"), "r") : NULL;
    long step_s;

    if (file) {
        if (fscanf(file, "%ld", &step_s) == 1)
            now->tv_sec += step_s;
        fclose(file);
    }
    return result;
}
