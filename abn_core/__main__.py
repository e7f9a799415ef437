from abn_core.cli import main

main()
