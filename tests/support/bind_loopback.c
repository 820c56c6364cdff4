/* For LD_PRELOAD: a socket bound to every interface is bound to 127.0.0.1 instead. */
#include <arpa/inet.h>
#include <string.h>
#include <sys/syscall.h>
#include <unistd.h>

int bind(int fd, const struct sockaddr *address, socklen_t size) {
    union { struct sockaddr_storage any; struct sockaddr_in v4; struct sockaddr_in6 v6; } copy = {0};
    if (size > sizeof copy) return syscall(SYS_bind, fd, address, size);
    memcpy(&copy, address, size);
    if (copy.any.ss_family == AF_INET && copy.v4.sin_addr.s_addr == INADDR_ANY)
        inet_pton(AF_INET, "127.0.0.1", &copy.v4.sin_addr);
    if (copy.any.ss_family == AF_INET6 && IN6_IS_ADDR_UNSPECIFIED(&copy.v6.sin6_addr))
        inet_pton(AF_INET6, "::ffff:127.0.0.1", &copy.v6.sin6_addr);
    return syscall(SYS_bind, fd, &copy, size);
}
