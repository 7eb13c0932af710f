/* Preloaded, this delays and counts each fsync and fdatasync. slow_disk.py defines DELAY_NS and COUNTER_PATH. */

#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <stdint.h>
#include <sys/mman.h>
#include <time.h>
#include <unistd.h>

static uint64_t *counter = MAP_FAILED;

/* At load, before the program gives up root. The mapping leaves no descriptor open. */
__attribute__((constructor)) static void map_counter(void)
{
    int file = open(COUNTER_PATH, O_RDWR | O_CLOEXEC);
    if (file >= 0) {
        counter = mmap(NULL, sizeof *counter, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
        close(file);
    }
}

/* The delay comes first, so that a kill during it finds the data written but not yet synced. */
static int slowly(const char *name, int file)
{
    int (*real)(int) = dlsym(RTLD_NEXT, name);
    struct timespec left = {DELAY_NS / 1000000000, DELAY_NS % 1000000000};
    while (nanosleep(&left, &left) < 0 && errno == EINTR)
        continue;
    if (counter != MAP_FAILED)
        __atomic_add_fetch(counter, 1, __ATOMIC_RELAXED);
    return real(file);
}

int fsync(int file)
{
    return slowly("fsync", file);
}

int fdatasync(int file)
{
    return slowly("fdatasync", file);
}
