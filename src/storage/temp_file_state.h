/* The insides of a temp file, for temp_file*.c and shared_folder.c. */
#pragma once

#include "os/access.h"
#include "os/thread.h"
#include "storage/file.h"
#include "storage/temp_file.h"

/* The byte that a live writer locks: far from the data, since SMB's locks are mandatory. */
#define WRITER_LOCK (UINT64_C(1) << 62)

enum { OWNER_ACCESS = 0600, DEFAULT_ACCESS = 0666, MAX_OPEN_FILES = 16 };

typedef struct temp_file {
    mounted_file file;
    temp_group *group; /* NULL in a shared folder */
    char *path;        /* NULL while unnamed */
    bool hidden;       /* `path` is removed on close */
    char *published;   /* where it, or a copy, was last published */
    bool keeps_access;
    os_access access;

    unsigned users; /* the group's lock guards these two, and the handle */
    int failure;    /* errno from suspending or resuming it */
} temp_file;

struct temp_group {
    atomic_uint references;
    storage *store;
    char *folder;
    char *spool;     /* the local folder used in its place, or NULL */
    char prefix[48]; /* of the hidden names: the same for all saves to one path */
    size_t count, created;
    bool lacks_links, lacks_rename;

    /* Files that are too many to keep open share the slots. A closed file holds no lock, so they are named
     * "ANCHOR.NUMBER", after an anchor file that holds it for them. */
    bool shares_slots;
    char *anchor_path;
    os_file anchor;
    os_mutex lock;
    os_condition slot_freed;
    temp_file *slots[MAX_OPEN_FILES];
    size_t next_slot;
};

/* A random path, for the caller to free; NULL when memory runs out. */
char *temp_hidden_path(const temp_group *group, const char *folder);

/* Creates a file that is never open to more users than `self` will be once published. */
int temp_file_create_like(const temp_file *self, const char *path, os_creation how, os_file *handle);

/* Sets such a file's final permissions, and syncs it. */
int temp_file_seal(const temp_file *self, os_file handle);

/* Closes a new file that its mount could not resize, so that it can be renamed or removed. */
void temp_file_end_append_only(temp_file *self);

/* Sets `lacks_rename` by renaming the file at `*path` to another hidden name. */
int temp_group_probe_rename(temp_group *group, char **path);

/* Replaces `path` atomically. Does not sync. */
int temp_file_rename(temp_file *self, const char *path);
void temp_file_close(storage_file *file);
