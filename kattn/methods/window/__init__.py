from kattn.methods.window.method import Window as Window
