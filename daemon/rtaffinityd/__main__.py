from rtaffinityd.main import main

main()
