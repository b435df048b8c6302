// A small OpenAI-like server whose tokens come from GPU memory: model NAME PORT MIB
//
// It reads `max_tokens`, `"stream": true` and `pause_ms` between tokens from a request. `"crash"` kills it,
// `"hang up"` closes the connection, `"head only"` closes it after the headers, and `"fade"` kills it a moment after it
// has closed. It prints what happens, a line each. With WAIT_FOR in its environment, it listens only once that file
// exists. PAUSE_MS is the default pause. With CUDA=late it starts CUDA at its first completion, and with CUDA=never it has none.
//
// It reads the file WEIGHTS, and binds the Unix socket SOCKET, if those are set.
//
// After `"freeze"` it answers nothing more, and after `"sicken"` its GETs fail. `"echo"` sends the body back. It lists an adapter
// from a POST to /v1/load_lora_adapter until one to /v1/unload_lora_adapter. `"unframed"` ends the answer by closing, or with
// `"then die"` by exiting. `"held"` waits until the simulator's directory has a file `go`.
//
// It counts its tokens in /metrics as vLLM does. With NEEDS_KEY, its /v1/models answers only a request that has some key.
#define _GNU_SOURCE
#include <arpa/inet.h>
#include <netinet/tcp.h>
#include <poll.h>
#include <pthread.h>
#include <signal.h>
#include <string.h>
#include <sys/un.h>
#include <unistd.h>

#include "kernels.h"

#define SAMPLES 64

static const char *name;
static u64 weights, stride, samples[SAMPLES];

static _Atomic int is_frozen, is_sick, has_adapter, tokens_made;
static u64 size;

static void say(const char *event) { dprintf(1, "%s %s\n", name, event); }

static int has_cuda(const char *how) { return !strcmp(getenv("CUDA") ?: "", how); }

static void load(void) {
    // The simulated driver shows every GPU, whatever this variable says.
    open_device(atoi(getenv("CUDA_VISIBLE_DEVICES") ?: "0"));
    MUST(cuMemAlloc_v2(&weights, size));
    launch(fill, 256, 256, weights, size / 8, getpid(), 0);
    MUST(cuCtxSynchronize());
    stride = size / SAMPLES;
    for (int at = 0; at < SAMPLES; at++) samples[at] = read_word(weights + at * stride);
}

static pthread_once_t is_loaded = PTHREAD_ONCE_INIT;

static long number_after(const char *text, const char *key, long otherwise) {
    const char *at = strcasestr(text, key);
    return at ? strtol(at + strlen(key) + strspn(at + strlen(key), "\": "), NULL, 10) : otherwise;
}

static int hangs_up(int client, int milliseconds) { return poll(&(struct pollfd){client, POLLRDHUP, 0}, 1, milliseconds); }

static void send_chunk(int client, const char *text) { dprintf(client, "%zx\r\n%s\r\n", strlen(text), text); }

static void reply(int client, int status, const char *text) {
    dprintf(client, "HTTP/1.1 %d \r\nTransfer-Encoding: chunked\r\n\r\n%zx\r\n%s\r\n0\r\n\r\n", status, strlen(text), text);
}

// Returns false if the client has gone.
static int complete(int client, const char *head, const char *body, long length) {
    long tokens = number_after(body, "max_tokens", 1), pause_ms = number_after(body, "pause_ms", atoi(getenv("PAUSE_MS") ?: "0"));
    int streams = strstr(body, "\"stream\":true") || strstr(body, "\"stream\": true");
    const char *key = strcasestr(head, "\nauthorization: ");
    if (!has_cuda("never")) MUST(pthread_once(&is_loaded, load) || cuCtxSetCurrent(context));
    char token[96], part[512], headers[512];
    snprintf(headers, sizeof headers,
             "HTTP/1.1 200 OK\r\nContent-Type: %s\r\nTransfer-Encoding: chunked\r\n"
             "X-Pid: %d\r\nX-Length: %ld\r\nX-Key: %.*s\r\nX-Path: %.*s\r\n\r\n",
             streams ? "text/event-stream" : "application/json", getpid(), length, key ? (int)strcspn(key + 16, "\r") : 0,
             key ? key + 16 : "", (int)strcspn(head, "\r"), head);
    if (streams) dprintf(client, "%s", headers);
    char *text = calloc(tokens + 1, sizeof token);
    int is_gone = 0;
    for (long at = 0; at < tokens && !(is_gone = hangs_up(client, pause_ms)); at++) {
        int is_right = has_cuda("never") || read_word(weights + at % SAMPLES * stride) == samples[at % SAMPLES];
        snprintf(token, sizeof token, "%s-%ld;", is_right ? name : "WRONG", at);
        strcat(text, token);
        tokens_made++;
        snprintf(part, sizeof part,
                 "data: {\"choices\":[{\"index\":0,\"text\":\"%s\",\"logprobs\":{\"tokens\":[\"%s\"],\"token_logprobs\":[-1]}}]}\n\n",
                 token, token);
        if (streams) send_chunk(client, part);
    }
    if (!is_gone && streams) send_chunk(client, "data: [DONE]\n\n");
    if (!is_gone && !streams) {
        dprintf(client, "%s", headers);
        send_chunk(client, "{\"choices\":[{\"index\":0,\"text\":\"");
        send_chunk(client, text);
        send_chunk(client, "\"}]}");
    }
    free(text);
    say(is_gone ? "dropped" : "answered");
    if (!is_gone) send_chunk(client, "");
    return !is_gone;
}

static void *converse(void *argument) {
    int client = (int)(long)argument, is_open = 1;
    FILE *from = fdopen(client, "r");
    while (is_open) {
        char head[8192] = "";
        size_t used = 0;
        while (!strstr(head, "\r\n\r\n") && used < sizeof head - 2 && fgets(head + used, sizeof head - used, from))
            used = strlen(head);
        long length = number_after(head, "\ncontent-length", 0);
        char *body = calloc(length + 1, 1);
        is_open = strstr(head, "\r\n\r\n") && fread(body, 1, length, from) == (size_t)length;
        char text[512];
        is_frozen |= strstr(body, "\"freeze\"") != NULL;
        is_sick |= strstr(body, "\"sicken\"") != NULL;
        while (is_frozen) pause();
        if (strstr(head, "load_lora_adapter")) has_adapter = !strstr(head, "unload");
        if (is_open && !strncmp(head, "GET /metrics ", 13)) {
            snprintf(text, sizeof text, "vllm:generation_tokens_total{engine=\"0\"} %d.0\n", tokens_made);
            reply(client, 200, text);
        } else if (is_open && getenv("NEEDS_KEY") && strstr(head, "/v1/models ") && !strcasestr(head, "\nauthorization: ")) {
            reply(client, 401, "{}");
        } else if (is_open && !strncmp(head, "GET ", 4)) {
            snprintf(text, sizeof text, "{\"data\":[{\"id\":\"%s\",\"max_model_len\":4096}%s]}", name,
                     has_adapter ? ",{\"id\":\"adapter\",\"parent\":\"base\"}" : "");
            reply(client, is_sick ? 503 : 200, text);
        } else if (is_open && strstr(body, "\"echo\"")) {
            reply(client, 200, body);
        } else if (is_open && !strncmp(head, "POST /v1/responses ", 19)) {
            snprintf(text, sizeof text, "{\"id\": \"resp_%s\"}", name);
            reply(client, 200, text);
        } else if (is_open) {
            say("asked");
            snprintf(text, sizeof text, "%s/go", getenv("CUWAKE_SIM_DIR") ?: ".");
            while (strstr(body, "\"held\"") && access(text, F_OK)) usleep(5000);
            if (strstr(body, "\"crash\"")) _exit(7);
            if (strstr(body, "\"fade\"")) {
                shutdown(client, SHUT_RDWR);
                usleep(50000);
                _exit(7);
            }
            if (strstr(body, "\"unframed\"")) {
                dprintf(client, "HTTP/1.0 200 OK\r\n\r\nsome");
                if (strstr(body, "\"then die\"")) _exit(7);
                break;
            }
            int sends_head_only = strstr(body, "\"head only\"") != NULL;
            if (sends_head_only) dprintf(client, "HTTP/1.1 200 OK\r\nContent-Length: 9\r\n\r\n");
            is_open = !sends_head_only && !strstr(body, "\"hang up\"") && complete(client, head, body, length);
        }
        free(body);
    }
    fclose(from);
    return NULL;
}

int main(int count, char **arguments) {
    MUST(count < 4);
    name = arguments[1];
    signal(SIGPIPE, SIG_IGN);
    say("started");
    if (getenv("WEIGHTS")) MUST(fclose(fopen(getenv("WEIGHTS"), "r")));
    size = atol(arguments[3]) * MIB;
    if (!getenv("CUDA")) pthread_once(&is_loaded, load);
    while (getenv("WAIT_FOR") && access(getenv("WAIT_FOR"), F_OK)) usleep(5000);

    if (getenv("SOCKET")) {
        struct sockaddr_un path = {AF_UNIX, ""};
        strncpy(path.sun_path, getenv("SOCKET"), sizeof path.sun_path - 1);
        int local = socket(AF_UNIX, SOCK_STREAM, 0);
        MUST(bind(local, (struct sockaddr *)&path, sizeof path) || listen(local, 4));
    }
    int listener = socket(AF_INET, SOCK_STREAM, 0), yes = 1;
    struct sockaddr_in address = {AF_INET, htons(atoi(arguments[2])), {htonl(INADDR_LOOPBACK)}, {0}};
    setsockopt(listener, SOL_SOCKET, SO_REUSEADDR, &yes, sizeof yes);
    setsockopt(listener, IPPROTO_TCP, TCP_NODELAY, &yes, sizeof yes);
    MUST(bind(listener, (struct sockaddr *)&address, sizeof address) || listen(listener, 1024));
    for (;;) {
        pthread_t thread;
        long client = accept(listener, NULL, NULL);
        if (client >= 0) MUST(pthread_create(&thread, NULL, converse, (void *)client) || pthread_detach(thread));
    }
}
