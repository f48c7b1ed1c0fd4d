<launch>
  <arg name="cameras" default="front=/camera/image_raw" description="[NAME=]TOPIC, with commas between several"/>
  <arg name="config" default="" description="The daemon's TOML file"/>
  <arg name="model" default="" description="starter, starter-b, a checkpoint or a bundle"/>
  <arg name="state" default="" description="The state folder"/>
  <arg name="rate" default="0.0" description="Most frames a second to label; 0.0 is all"/>

  <node pkg="roadscene_ros" exec="node" name="roadscene" output="screen" respawn="true" respawn_delay="2.0">
    <param name="cameras" value="$(var cameras)" value-sep=","/>
    <param name="config" value="$(var config)" type="str"/>
    <param name="model" value="$(var model)" type="str"/>
    <param name="state" value="$(var state)" type="str"/>
    <param name="rate" value="$(var rate)" type="float"/>
  </node>
</launch>
