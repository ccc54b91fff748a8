"""Each board's description (board.toml) and board-specific C code. Installed as the package firmware_gen.boards."""
