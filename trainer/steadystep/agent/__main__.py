from steadystep.agent.main import main

main()
