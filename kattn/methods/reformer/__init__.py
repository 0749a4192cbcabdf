from kattn.methods.reformer.method import Reformer as Reformer
