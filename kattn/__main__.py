from kattn.cli import main

raise SystemExit(main())
