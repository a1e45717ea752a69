/* When ComfyUI's stock loaders stream, for the tests of both the doctor and the node pack. A row is the model, the GPU's
 * room for weights (0 on a CPU) and the RAM, in MB; and whether it streams. */
{14000, 9000, 32000, true}, /* Wan's expert on a 12 GB card */
{14000, 13990, 32000, true},
{14000, 14010, 32000, false},
{14000, 9000, 41990, true},
{14000, 9000, 42010, false},
{25610, 0, 32000, true},
{25590, 0, 32000, false},
