from abn_export.cli import export_main

export_main()
