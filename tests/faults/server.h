#ifndef TESTS_FAULTS_SERVER_H
#define TESTS_FAULTS_SERVER_H

/* Serves ranges of a folder's files on loopback, from children that end with this process. Returns the port. */
unsigned server_start(const char *folder);

#endif
