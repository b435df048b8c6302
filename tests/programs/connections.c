// Holds TCP connections: connections PORT
//
// It connects to PORT, prints a port of its own and accepts one client there. Three more connections stay inside, each
// with unread bytes. For a line on stdin it prints what it reads from each of the five, and whether each is still open.
#include <arpa/inet.h>
#include <string.h>
#include <unistd.h>

#include "kernels.h"

// With AF_INET6 it takes IPv4 clients, under mapped addresses.
static int listen_in(int family, int *port) {
    struct sockaddr_in6 address = {.sin6_family = family};
    if (family == AF_INET) ((struct sockaddr_in *)&address)->sin_addr.s_addr = htonl(INADDR_LOOPBACK);
    else inet_pton(AF_INET6, "::ffff:127.0.0.1", &address.sin6_addr);
    int listener = socket(family, SOCK_STREAM, 0);
    if (listener < 0 && family == AF_INET6) return listen_in(AF_INET, port);
    MUST(bind(listener, (struct sockaddr *)&address, sizeof address) || listen(listener, 1));
    MUST(getsockname(listener, (struct sockaddr *)&address, &(socklen_t){sizeof address}));
    *port = ntohs(address.sin6_port);
    return listener;
}

static int connect_to(int port) {
    struct sockaddr_in address = {AF_INET, htons(port), {htonl(INADDR_LOOPBACK)}, {0}};
    int connection = socket(AF_INET, SOCK_STREAM, 0);
    MUST(connect(connection, (struct sockaddr *)&address, sizeof address));
    return connection;
}

static int accept_one(int listener) {
    int connection = accept(listener, NULL, NULL);
    MUST(connection < 0 || close(listener));
    return connection;
}

static int with_unread(const char *words, int family, int writer_leaves) {
    int port, listener = listen_in(family, &port), writer = connect_to(port), reader = accept_one(listener);
    MUST(write(writer, words, strlen(words)) < 0 || (writer_leaves && close(writer)));
    return reader;
}

static void report(const char *name, int connection) {
    char words[32] = "";
    recv(connection, words, sizeof words - 1, MSG_DONTWAIT);
    printf("%s:%s:%s ", name, words, recv(connection, &(char){0}, 1, MSG_DONTWAIT) ? "open" : "ended");
}

int main(int count, char **arguments) {
    MUST(count < 2);
    setlinebuf(stdout);
    open_device(0);
    int plain = with_unread("one", AF_INET, 0), mapped = with_unread("two", AF_INET6, 0);
    int left = with_unread("three", AF_INET, 1);
    int port, outgoing = connect_to(atoi(arguments[1])), listener = listen_in(AF_INET, &port);
    printf("%d\n", port);
    int incoming = accept_one(listener);
    puts("accepted");
    for (char line[8]; fgets(line, sizeof line, stdin); puts("")) {
        report("plain", plain), report("mapped", mapped), report("left", left);
        report("outgoing", outgoing), report("incoming", incoming);
    }
}
