/* What echo_main.c needs of the file that it is linked with. */
#ifndef ECHO_WORKER_H
#define ECHO_WORKER_H

extern const char server_name[];

/* Starts a thread, and returns what `give_client` takes for it. Exits if it cannot. */
int start_worker(void);
void give_client(int worker, int client);

#endif
