from firmware_gen.cli import main

main()
