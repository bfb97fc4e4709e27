from moeconf.cli import main

raise SystemExit(main())
