from softmaxx.cli import main

main()
