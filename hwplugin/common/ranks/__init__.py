"""How the ranks find each other, agree, and notice that one is lost."""
