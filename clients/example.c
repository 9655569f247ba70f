/* A 1 kHz loop that reports how long after its due time each cycle ends.
 *
 *     cc -O2 -o example example.c && ./example control 10000
 */
#include "rtaffinity.h"

#define PERIOD_NS 1000000
#define SECOND_NS 1000000000

static struct rtaffinity reporter;

static int64_t now_ns(void)
{
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (int64_t)now.tv_sec * SECOND_NS + now.tv_nsec;
}

int main(int argc, char **argv)
{
    if (argc != 3) {
        fprintf(stderr, "usage: %s TASK CYCLES\n", argv[0]);
        return 2;
    }
    if (rtaffinity_open(&reporter, argv[1], NULL) < 0) {
        perror("rtaffinity_open");
        return 1;
    }
    int64_t due_ns = now_ns();
    for (long cycles = atol(argv[2]); cycles > 0; cycles--) {
        due_ns += PERIOD_NS;
        struct timespec due = {(time_t)(due_ns / SECOND_NS), (long)(due_ns % SECOND_NS)};
        while (clock_nanosleep(CLOCK_MONOTONIC, TIMER_ABSTIME, &due, NULL) == EINTR)
            continue;
        /* The cycle's work goes here. */
        rtaffinity_record(&reporter, now_ns() - due_ns);
    }
    rtaffinity_close(&reporter);
    return 0;
}
