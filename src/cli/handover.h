/* What a leader and the processes that it started send each other over their sockets. Each function
 * is false if the other side has gone, or without memory. */
#ifndef PS_CLI_HANDOVER_H
#define PS_CLI_HANDOVER_H

#include "base/settings.h"

bool ps_handover_send(int socket, const void *bytes, size_t size);
bool ps_handover_receive(int socket, void *bytes, size_t size);

/* Those of the table that can bear on opening a model and a device. */
bool ps_handover_send_settings(int socket, const ps_settings *settings);
bool ps_handover_receive_settings(int socket, ps_settings *settings);

/* A place in an MPI job: the environment and, from MPICH's mpirun, the descriptor that it names. */
bool ps_handover_send_place(int socket, const ps_settings *settings);
bool ps_handover_receive_place(int socket);

#endif
