/* From measured facts to the bottleneck, the expected time and the fix. It touches no hardware. */
#ifndef TL_DOCTOR_VERDICT_H
#define TL_DOCTOR_VERDICT_H

#include "doctor/facts.h"
#include "doctor/notes.h"

typedef struct verdict {
    note bottleneck;
    double expected_seconds; /* negative if the facts do not tell */
} verdict;

verdict verdict_for(const facts *known);

/* Whether the device could use more lanes, or faster ones, than its slot gives it. */
bool pci_link_is_held_back(const os_pci_link *link);

#endif
