// A stand-in for a model server such as vLLM, for docs/serve-walkthrough.md.
//
//   cc examples/toy_model.c -o toy_model -ldl
//   ./toy_model NAME PORT MIB
//
// It fills MIB mebibytes of GPU memory, where a real server would keep its weights, and puts a greeting at the start.
// Each POST gets an OpenAI-style completion with that greeting, read back from the GPU. Any other request gets 200,
// so it passes a health check. It loads the driver at run time, so building it needs no CUDA toolkit.
#define _GNU_SOURCE
#include <arpa/inet.h>
#include <dlfcn.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

static void *libcuda;

static void fail(const char *what, int code) {
    fprintf(stderr, "toy_model: %s failed (%d)\n", what, code);
    exit(1);
}

// Calls the driver function `name`, whose parameter list is `types`.
#define CU(name, types, ...)                                                \
    do {                                                                    \
        int code = ((int(*) types)dlsym(libcuda, #name))(__VA_ARGS__);      \
        if (code) fail(#name, code);                                        \
    } while (0)

// Reads one request to its end, and returns whether it is a POST.
static int read_request(FILE *client) {
    char line[4096];
    long body_length = 0;
    int is_post = fgets(line, sizeof line, client) && !strncmp(line, "POST ", 5);
    while (fgets(line, sizeof line, client) && strcmp(line, "\r\n"))
        if (!strncasecmp(line, "Content-Length:", 15)) body_length = atol(line + 15);
    while (body_length > 0 && fgetc(client) != EOF) body_length--;
    return is_post;
}

int main(int argc, char **argv) {
    if (argc != 4) {
        fprintf(stderr, "usage: toy_model NAME PORT MIB\n");
        return 2;
    }
    const char *name = argv[1];
    size_t size = (size_t)atoi(argv[3]) << 20;
    char text[128], *data = size ? malloc(size) : NULL;
    if (!data) fail("allocating MIB mebibytes", 0);
    memset(data, 1, size);
    snprintf(data, sizeof text, "Hello from %s", name);

    if (!(libcuda = dlopen("libcuda.so.1", RTLD_NOW))) fail(dlerror(), 0);
    void *context;
    uint64_t weights;
    CU(cuInit, (unsigned), 0);
    CU(cuDevicePrimaryCtxRetain, (void **, int), &context, 0);
    CU(cuCtxSetCurrent, (void *), context);
    CU(cuMemAlloc_v2, (uint64_t *, size_t), &weights, size);
    CU(cuMemcpyHtoD_v2, (uint64_t, const void *, size_t), weights, data, size);
    free(data);

    struct sockaddr_in address = {.sin_family = AF_INET, .sin_port = htons(atoi(argv[2]))};
    address.sin_addr.s_addr = htonl(INADDR_LOOPBACK);
    int listener = socket(AF_INET, SOCK_STREAM, 0), on = 1;
    setsockopt(listener, SOL_SOCKET, SO_REUSEADDR, &on, sizeof on);
    if (bind(listener, (void *)&address, sizeof address) || listen(listener, 16)) fail("listening", 0);

    for (;;) {
        FILE *client = fdopen(accept(listener, NULL, NULL), "r");
        if (!client) continue;
        char body[512] = "{}\n", response[1024];
        if (read_request(client)) {
            CU(cuMemcpyDtoH_v2, (void *, uint64_t, size_t), text, weights, sizeof text);
            snprintf(body, sizeof body,
                     "{\"object\":\"text_completion\",\"model\":\"%s\",\"choices\":[{\"index\":0,\"text\":\"%s\"}]}\n",
                     name, text);
        }
        int length = snprintf(response, sizeof response,
                              "HTTP/1.1 200 OK\r\nContent-Type: application/json\r\nContent-Length: %zu\r\n"
                              "Connection: close\r\n\r\n%s",
                              strlen(body), body);
        send(fileno(client), response, length, MSG_NOSIGNAL);
        fclose(client);
    }
}
