/* A fake of Mbed's GPIO function port_write. Arduino's Mbed core links all of Mbed with --whole-archive, so a sketch
 * must not define any symbol that Mbed defines. With this fake, such a clash also fails to link in tests. */
void port_write(void *port, int value) { *(int *)port = value; }
