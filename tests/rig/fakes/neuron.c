/* Preloaded, it answers the one ioctl of the Neuron driver that gives a chip's PCI address.
 * A fake device file is a plain file that holds the address. */
#define _GNU_SOURCE
#include <errno.h>
#include <fcntl.h>
#include <linux/ioctl.h>
#include <stdio.h>
#include <sys/syscall.h>
#include <unistd.h>

typedef struct { unsigned index, domain, bus; unsigned char slot, function; } Place;

int ioctl(int descriptor, unsigned long request, Place *place) {
    if (request != _IOR('N', 106, Place *)) return syscall(SYS_ioctl, descriptor, request, place);
    char path[40];
    sprintf(path, "/proc/self/fd/%d", descriptor);
    FILE *file = fopen(path, "r");
    int found = fscanf(file, "%x:%x:%hhx.%hhx", &place->domain, &place->bus, &place->slot, &place->function);
    fclose(file);
    /* Any other mode would attach the process to the chip. */
    int free_access = (fcntl(descriptor, F_GETFL) & O_ACCMODE) == O_WRONLY;
    return found == 4 && free_access && !place->index ? 0 : (errno = EINVAL, -1);
}
