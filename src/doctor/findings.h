/* The facts, in words. */
#ifndef TL_DOCTOR_FINDINGS_H
#define TL_DOCTOR_FINDINGS_H

#include "doctor/facts.h"
#include "doctor/notes.h"

void describe_facts(const facts *known, notes *out);

#endif
