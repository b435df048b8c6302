// Holds TCP connections of each kind: connections PORT
//
// It connects to PORT, prints a port of its own and accepts one client there. The rest stay inside. For a line on stdin
// it prints a line for each: its name, the start of what it reads, and whether it is then open, ended or reset.
#include <arpa/inet.h>
#include <errno.h>
#include <string.h>
#include <unistd.h>

#include "kernels.h"

static struct { const char *name; int socket; } held[16];
static int held_count;

static void hold(const char *name, int socket) { held[held_count++] = (typeof(held[0])){name, socket}; }

// With AF_INET6 it takes IPv4 clients, under mapped addresses.
static int listen_in(int family, int *port) {
    struct sockaddr_in6 address = {.sin6_family = family};
    if (family == AF_INET) ((struct sockaddr_in *)&address)->sin_addr.s_addr = htonl(INADDR_LOOPBACK);
    else inet_pton(AF_INET6, "::ffff:127.0.0.1", &address.sin6_addr);
    int listener = socket(family, SOCK_STREAM, 0);
    if (listener < 0 && family == AF_INET6) return listen_in(AF_INET, port);
    MUST(setsockopt(listener, SOL_SOCKET, SO_REUSEADDR, &(int){1}, sizeof(int)));
    MUST(bind(listener, (struct sockaddr *)&address, sizeof address) || listen(listener, 4));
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

struct Pair { int writer, reader; };

static struct Pair with_unread_words(int family) {
    int port, listener = listen_in(family, &port), writer = connect_to(port), reader = accept(listener, NULL, NULL);
    MUST(reader < 0 || close(listener) || write(writer, "words", 5) != 5);
    return (struct Pair){writer, reader};
}

static void make_pairs(void) {
    hold("plain", with_unread_words(AF_INET).reader);
    hold("mapped", with_unread_words(AF_INET6).reader);

    struct Pair pair = with_unread_words(AF_INET);
    MUST(shutdown(pair.writer, SHUT_WR) || write(pair.reader, "reply", 5) != 5);
    hold("half-closed", pair.reader), hold("half-open", pair.writer);

    pair = with_unread_words(AF_INET);
    MUST(close(pair.writer));
    hold("writer-left", pair.reader);

    pair = with_unread_words(AF_INET);
    MUST(shutdown(pair.reader, SHUT_WR) || close(pair.writer));
    hold("both-finished", pair.reader);
}

static void report(const char *name, int socket) {
    char words[8] = "";
    long read = recv(socket, words, sizeof words - 1, MSG_DONTWAIT);
    if (read > 0) read = recv(socket, &(char){0}, 1, MSG_DONTWAIT);
    printf("%s %s:%s\n", name, words, read == 0 ? "ended" : errno == EAGAIN ? "open" : "reset");
}

int main(int count, char **arguments) {
    MUST(count < 2);
    setlinebuf(stdout);
    open_device(0);
    make_pairs();
    int port, listener = listen_in(AF_INET, &port);
    hold("outgoing", connect_to(atoi(arguments[1])));
    printf("%d\n", port);
    hold("incoming", accept(listener, NULL, NULL));
    hold("unaccepted", connect_to(port));
    puts("ready");
    for (char line[8]; fgets(line, sizeof line, stdin);)
        for (int at = 0; at < held_count; at++) report(held[at].name, held[at].socket);
}
