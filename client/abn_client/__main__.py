from abn_client.cli import main

main()
