// Sends a descriptor to another process, on a socket that is named for its pid.
#pragma once
#include <stddef.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#include "driver.h"

typedef union { struct cmsghdr header; char room[CMSG_SPACE(sizeof(int))]; } Rights;

static int inbox;

static inline struct sockaddr_un inbox_of(int pid) {
    struct sockaddr_un address = {.sun_family = AF_UNIX};
    sprintf(address.sun_path + 1, "inbox-%d", pid);
    return address;
}

static inline void open_inbox(void) {
    struct sockaddr_un address = inbox_of(getpid());
    MUST(bind(inbox = socket(AF_UNIX, SOCK_DGRAM, 0), (void *)&address, sizeof address));
}

static inline void send_descriptor(int pid, int descriptor, u64 label) {
    struct sockaddr_un address = inbox_of(pid);
    Rights rights = {.header = {.cmsg_len = CMSG_LEN(sizeof(int)), .cmsg_level = SOL_SOCKET, .cmsg_type = SCM_RIGHTS}};
    memcpy(CMSG_DATA(&rights.header), &descriptor, sizeof descriptor);
    struct msghdr message = {&address, sizeof address, &(struct iovec){&label, 8}, 1, &rights, sizeof rights, 0};
    MUST(sendmsg(inbox, &message, 0) != 8);
}

static inline int receive_descriptor(u64 *label) {
    Rights rights;
    int descriptor;
    struct msghdr message = {NULL, 0, &(struct iovec){label, 8}, 1, &rights, sizeof rights, 0};
    MUST(recvmsg(inbox, &message, 0) != 8);
    memcpy(&descriptor, CMSG_DATA(&rights.header), sizeof descriptor);
    return descriptor;
}
