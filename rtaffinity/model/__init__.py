"""Values and pure rules: nothing here touches a file, a clock or a socket."""
