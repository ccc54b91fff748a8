from qat.cli import main

main()
