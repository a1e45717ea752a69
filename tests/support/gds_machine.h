/* A made-up /proc, /sys, /dev, /run and /etc, which the library reads through TENSORLIFT_TEST_GDS_ROOT. */
#ifndef TESTS_SUPPORT_GDS_MACHINE_H
#define TESTS_SUPPORT_GDS_MACHINE_H

/* Starts a new one that meets every condition: nvidia-fs, and the scratch folder on ext4 on nvme0n1. In the paths and
 * texts below, "MAJ:MIN" stands for that folder's device. */
void gds_machine_make(void);
void gds_machine_write(const char *path, const char *contents);
void gds_machine_link(const char *path, const char *folder); /* makes the folder too */
void gds_machine_remove(const char *path);

#endif
